import django.core.validators
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("contacts", "0001_initial")]

    operations = [
        migrations.AddField(
            model_name="contact", name="line", field=models.PositiveIntegerField(default=0), preserve_default=False
        ),
        migrations.AlterField(
            model_name="contact",
            name="name",
            field=models.CharField(
                max_length=100, validators=[django.core.validators.ProhibitNullCharactersValidator()]
            ),
        ),
        migrations.AlterField(model_name="contact", name="email", field=models.EmailField(max_length=254, unique=True)),
    ]
