"""A subclass of a pooling backend that knows how to log in, and that prepares each connection in its own way."""

from dj_db_conn_pool.backends.postgresql import base


class DatabaseWrapper(base.DatabaseWrapper):
    def get_connection_params(self):
        return super().get_connection_params() | {"dbname": self.settings_dict["REAL_NAME"]}

    def get_new_connection(self, conn_params):
        connection = super().get_new_connection(conn_params)
        connection.cursor().execute("SET application_name = 'vault'")
        connection.commit()
        return connection
