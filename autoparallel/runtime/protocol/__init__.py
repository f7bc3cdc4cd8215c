"""The messages between a client and its workers, and the channel that carries them."""
