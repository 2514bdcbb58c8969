from octile.cli import app

app(prog_name="octile")
