"""The probe: a test of the model's real layers, on the device."""
