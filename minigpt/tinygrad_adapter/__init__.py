"""Code that depends on tinygrad's private names. Check it first when the pinned version changes."""

from minigpt.tinygrad_adapter.compatibility import install_backports

install_backports()
