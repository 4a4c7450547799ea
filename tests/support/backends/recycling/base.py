"""A backend that keeps connections for reuse, and whose name does not say so."""

from django.db.backends.postgresql import base

spare = []


class DatabaseWrapper(base.DatabaseWrapper):
    def get_new_connection(self, conn_params):
        return spare.pop() if spare else super().get_new_connection(conn_params)

    def _close(self):
        if not self.connection.closed:
            spare.append(self.connection)
