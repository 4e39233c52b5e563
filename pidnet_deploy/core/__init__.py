"""What every layer needs: errors, atomic files, the cache, limits, devices and threads."""
