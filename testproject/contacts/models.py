from django.conf import settings
from django.core.validators import ProhibitNullCharactersValidator
from django.db import models


class Upload(models.Model):
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, on_delete=models.CASCADE, related_name="+")
    file = models.FileField(upload_to="contacts")
    run_id = models.BigIntegerField(null=True)

    def __str__(self):
        return f"Upload {self.pk}"


class Contact(models.Model):
    upload = models.ForeignKey(Upload, on_delete=models.CASCADE, related_name="contacts")
    line = models.PositiveIntegerField()  # of the upload's file
    name = models.CharField(max_length=100, validators=[ProhibitNullCharactersValidator()])
    email = models.EmailField(unique=True)

    def __str__(self):
        return self.name
