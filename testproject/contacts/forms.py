from django import forms

from .models import Upload


class UploadForm(forms.ModelForm):
    class Meta:
        model = Upload
        fields = ["file"]

    def clean_file(self):
        """Refuse at once a file in which no line could be read."""
        file = self.cleaned_data["file"]
        start = file.read(1024)
        if b"\0" in start:
            raise forms.ValidationError("The file is UTF-16, UTF-32 or not text. Save it as JSON Lines in UTF-8.")
        if b"\r" in start.rstrip() and b"\n" not in start:
            raise forms.ValidationError("The file's lines end with CR alone. Save it with LF or CRLF line endings.")
        return file
