"""The release number. Package metadata would be missing in a checkout that is not installed."""

VERSION = "0.6.0"
