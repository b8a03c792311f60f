"""`make fit`: refit the constants in data/. Name training or inference to refit one alone."""

import argparse

from gpumodel.calibration.fit import SUBJECTS, refit

if __name__ == "__main__":  # the fit's worker processes import this module too
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", nargs="?", choices=list(SUBJECTS))
    only = parser.parse_args().subject
    for subject in [only] if only else SUBJECTS:
        refit(subject)
    print("Refitted. Now run `gpumodel validate` for docs/accuracy.md, and `make notebooks`.")
