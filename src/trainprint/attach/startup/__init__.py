"""Put on a script's PYTHONPATH, so that its interpreter runs sitecustomize.py as it starts."""
