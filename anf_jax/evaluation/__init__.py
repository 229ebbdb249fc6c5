"""The engine that runs attacks over data and devices; suites; checks; mPSNR."""
