"""File formats: streaming safetensors, JSON configs and format versions."""
