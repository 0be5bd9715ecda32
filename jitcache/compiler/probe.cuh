// Reports a kernel's parameter types, and constants, out of the kernel's own compile.
//
// `report` is declared and never defined, so it adds nothing to the cubin. NVRTC still returns its
// mangled name, whose template arguments hold the constants and the types' names as integers.
namespace jitcache_probe {

using word = unsigned long long;
template <word...> struct words {};

template <word... A, word... B> __device__ auto operator+(words<A...>, words<B...>) {
  return words<A..., B...>();
}

template <class T> __device__ constexpr const char* spelling() { return __PRETTY_FUNCTION__; }

__device__ constexpr int length(const char* text) {
  int n = 0;
  while (text[n]) ++n;
  return n;
}

__device__ constexpr word eight_bytes(const char* text, int at) {
  word packed = 0;
  for (int i = 0; i < 8 && text[at + i]; ++i) packed |= word((unsigned char)text[at + i]) << 8 * i;
  return packed;
}

// T's spelling, ending in at least one zero byte.
template <class T, int N = length(spelling<T>()) / 8 + 1, word... Tail>
struct text : text<T, N - 1, eight_bytes(spelling<T>(), 8 * (N - 1)), Tail...> {};
template <class T, word... All> struct text<T, 0, All...> { using type = words<All...>; };

template <class T, bool = __is_enum(T)> struct base { using type = T; };
template <class T> struct base<T, true> { using type = __underlying_type(T); };

template <class T> __device__ auto both() {
  return typename text<T>::type() + typename text<typename base<T>::type>::type();
}

// One flat list, because mangling abbreviates a type that repeats.
template <class... A> __device__ auto describe(void (*)(A...)) {
  return (words<>() + ... + both<A>());
}

template <class Signature, long long... Constants> __global__ void report();

}  // namespace jitcache_probe
