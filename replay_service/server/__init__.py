"""The HTTP service and the recording proxy: the only code that knows the web stack."""
