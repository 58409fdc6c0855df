from veizik.cli.main import main
from veizik.site.installed_client import hold_client

hold_client()
main()
