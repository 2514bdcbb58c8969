"""The public functions: each checks its arguments, picks a back end and is a registered torch operator."""
