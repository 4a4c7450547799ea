from django.urls import path

from . import views

app_name = "contacts"
urlpatterns = [
    path("", views.start, name="start"),
    path("<int:upload_id>/", views.progress, name="progress"),
    path("<int:upload_id>/report/", views.report, name="report"),
]
