"""Reads CSV and TSV tables as workflow inputs. The CLI imports this package, so its imports must stay cheap."""
