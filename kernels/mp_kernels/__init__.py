"""Private: dtypes and arrays in, arrays out. Users import `mp_core`."""
