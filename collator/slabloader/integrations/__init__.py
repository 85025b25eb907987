"""What training frameworks need beyond a plain loader. They reach it through `loader.hooks` alone."""
