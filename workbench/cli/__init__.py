"""The `workbench` command and the IPython magics."""
