"""Image layers that we write ourselves, so that no engine's tar writer decides their bytes."""
