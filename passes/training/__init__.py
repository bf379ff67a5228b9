"""The passes that training adds."""
