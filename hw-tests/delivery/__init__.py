"""Tests the Debian package and the appliance image, each on an emulated machine."""
