"""What a quantized checkpoint's config says of its layers. `octile.models` and the vLLM plug-in both read it here."""
