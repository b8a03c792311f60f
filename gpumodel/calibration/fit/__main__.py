"""`make fit`: refit, and rewrite data/constants.csv and data/left_out.csv."""

from gpumodel.calibration.fit import refit, store

store(*refit())
print("Refitted. Now run `gpumodel validate` for docs/accuracy.md, and `make notebooks`.")
