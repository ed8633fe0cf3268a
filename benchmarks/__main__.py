import importlib
import sys

for name in sys.argv[1:] or ["resnet", "canvas"]:
    importlib.import_module(f"benchmarks.{name}").main()
