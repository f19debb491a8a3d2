import js from '@eslint/js'
import { defineConfig } from 'eslint/config'
import globals from 'globals'
import typescript from 'typescript-eslint'

export default defineConfig(js.configs.recommended, { files: ['*.js'], languageOptions: { globals: globals.browser } }, {
  files: ['**/*.cjs'],
  languageOptions: { globals: globals.node },
}, {
  files: ['*.ts'],
  extends: [typescript.configs.recommendedTypeChecked],
  languageOptions: { parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname } },
})
