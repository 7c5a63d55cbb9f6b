"""Where tensors live: device names, the plugin contract, and the devices that are built in."""
