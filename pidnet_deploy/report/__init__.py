"""Every page, table and chart, and all wording of results."""
