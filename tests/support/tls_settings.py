"""The test site, with an SSLContext in its database's OPTIONS as PyMySQL takes it. It cannot be copied or pickled."""

import ssl

from tests.settings import *  # noqa: F403
from tests.settings import DATABASES

_context = ssl.create_default_context()
_context.check_hostname, _context.verify_mode = False, ssl.CERT_NONE  # the private server signs its own certificate
DATABASES["default"]["OPTIONS"] = {"ssl": _context}
