"""The other engines that Antiphon is measured against."""
