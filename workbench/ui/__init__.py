"""The widgets. Only `wb.Workbench` imports this package, so nothing else needs Jupyter."""
