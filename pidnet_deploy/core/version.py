"""The release number, which also holds in a checkout that has not been installed."""

VERSION = "0.3.0"
