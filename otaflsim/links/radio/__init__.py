"""The radio between the clients and the server: hardware, fading, noise and interference."""
