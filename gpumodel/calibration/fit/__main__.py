"""`make fit`: refit the constants in data/. Name training or inference to refit one alone."""

import argparse

from gpumodel.calibration.fit import SUBJECTS, refit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("subject", nargs="?", choices=list(SUBJECTS))
only = parser.parse_args().subject
for subject in [only] if only else SUBJECTS:
    refit(subject)
print("Refitted. Now run `gpumodel validate` for docs/accuracy.md, and `make notebooks`.")
