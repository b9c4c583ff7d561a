def install(module, patches):
    pass
