"""The steps that make_fixtures.py runs for each definition in model_fixtures."""
