size: 1
config: {access_mode: ReadWriteMany}
