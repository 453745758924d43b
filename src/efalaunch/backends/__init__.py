"""Where nodes come from. Nothing above this package asks which back end it has."""
