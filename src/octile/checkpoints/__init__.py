"""How a quantized checkpoint describes and packs its layers. `octile.models` and the vLLM plug-in both read it here."""
