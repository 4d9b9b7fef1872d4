import sys

from stats import median

CASES = [([3, 1, 2], 2), ([4, 1, 3, 2], 2.5)]

wrong = [(values, expected) for values, expected in CASES if median(values) != expected]
for values, expected in wrong:
    print(f"median({values}) is {median(values)}, not {expected}")
print("FAILED" if wrong else "OK")
sys.exit(1 if wrong else 0)
