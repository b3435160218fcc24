"""The passes of a recipe: from one micro-batch on one chip to each rank's part of a whole step."""
