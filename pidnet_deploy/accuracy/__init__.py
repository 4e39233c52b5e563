"""The one comparison of an engine with its baseline, and the one gate that judges it.

Export, INT8 calibration, the bench and `pidnet-deploy` all fill a `comparison.Comparator`, and give
its result to a `gate.Gate`.
"""
