"""Four third-party projects, each with and without `strategy="efficient"`. Run `make projects`."""
