"""The problems of a call: their arrays, labels, starts and bounds."""
