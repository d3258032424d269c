from tests.storage.conftest import bus, config, db, store, store_url

__all__ = ["bus", "config", "db", "store", "store_url"]
