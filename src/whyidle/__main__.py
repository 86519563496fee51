from whyidle.cli import main

raise SystemExit(main())
