// Reports a kernel's parameter types, and constants, out of the kernel's own compile.
//
// `report` is declared and never defined, so it adds nothing to the cubin. NVRTC still returns its
// mangled name, whose template arguments hold the constants and the types' names as integers.
// Nothing here may be a variable: even a constexpr one would be in every cubin, and slow its load.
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

// T's spelling, ending in at least one zero byte. Halving keeps a long one within the depth limit.
template <class T, int First = 0, int Count = length(spelling<T>()) / 8 + 1> __device__ auto text() {
  if constexpr (Count == 1) {
    return words<eight_bytes(spelling<T>(), 8 * First)>();
  } else {
    return text<T, First, Count / 2>() + text<T, First + Count / 2, Count - Count / 2>();
  }
}

template <class T, bool = __is_enum(T)> struct base { using type = T; };
template <class T> struct base<T, true> { using type = __underlying_type(T); };

// One flat list, because mangling abbreviates a type that repeats.
template <class... A> __device__ auto describe(void (*)(A...)) {
  return (words<>() + ... + (text<A>() + text<typename base<A>::type>()));
}

// A constant's value as a built-in type, if it was an enum or a class such as integral_constant.
template <class T> __device__ constexpr auto number(const T& value) {
  if constexpr (__is_enum(T)) {
    return (typename base<T>::type)value;
  } else {
    return value * 1;
  }
}

// It is reported as its kind and its 64 bits.
enum Kind { SIGNED, UNSIGNED, REAL };
template <class T> __device__ constexpr Kind kind_of() { return SIGNED; }
template <> __device__ constexpr Kind kind_of<unsigned long>() { return UNSIGNED; }
template <> __device__ constexpr Kind kind_of<unsigned long long>() { return UNSIGNED; }
template <> __device__ constexpr Kind kind_of<float>() { return REAL; }
template <> __device__ constexpr Kind kind_of<double>() { return REAL; }

template <class T> __device__ constexpr long long kind(const T& value) {
  return kind_of<decltype(number(value))>();
}

template <class T> __device__ constexpr long long bits(const T& value) {
  static_assert(sizeof(number(value)) <= 8, "a constant has at most 64 bits");
  if constexpr (kind_of<decltype(number(value))>() == REAL) {
    return __builtin_bit_cast(long long, (double)number(value));
  } else {
    return (long long)number(value);
  }
}

template <class Signature, long long... Constants> __global__ void report();

}  // namespace jitcache_probe
