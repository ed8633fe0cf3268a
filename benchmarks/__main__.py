import importlib
import sys

for name in sys.argv[1:] or ["resnet", "shrinking", "canvas"]:
    importlib.import_module(f"benchmarks.{name}").main()
