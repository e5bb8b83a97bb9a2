"""Many runs in one call: seeds by settings."""
