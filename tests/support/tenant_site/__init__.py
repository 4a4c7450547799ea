"""The app that django-tenants needs for its tenants."""
