from django.db import models


class Article(models.Model):
    topic = models.CharField(max_length=200)
    review_run_id = models.BigIntegerField(null=True)
    published = models.ForeignKey("Draft", on_delete=models.PROTECT, null=True, related_name="+")
    shelved = models.BooleanField(default=False)

    def __str__(self):
        return self.topic


class Draft(models.Model):
    article = models.ForeignKey(Article, on_delete=models.CASCADE, related_name="drafts")
    text = models.TextField()

    def __str__(self):
        return f"Draft {self.pk} of {self.article}"
