"""The Helix merge: joins the attention results of context-parallel ranks."""
